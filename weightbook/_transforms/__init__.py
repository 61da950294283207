"""Weight transforms, and how a variable comes to read as their result. Start with transform.py."""

from weightbook._transforms import hints, keras_methods, shadowing, substitution
from weightbook._transforms.bundling import BundledTransform
from weightbook._transforms.gradients import straight_through
from weightbook._transforms.masking import FrozenZeros, Mask, is_pruned
from weightbook._transforms.replacing import Replacement, replaceable
from weightbook._transforms.transform import Masked, OwnVariable, Source, Stage, Transform, stack
