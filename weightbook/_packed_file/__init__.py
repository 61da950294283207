"""The bytes of a packed file, as docs/packed-format.md describes them. It needs no TensorFlow.

safetensors is imported inside the functions that use it. `weightbook kernels` imports this
package too, and must run from a clone on a GPU machine that has little more than JAX and Triton.
"""

from weightbook._packed_file import manifest
from weightbook._packed_file.coded import coded_bytes, encode_coded
from weightbook._packed_file.encoding import encode_codebook, packed_fields
from weightbook._packed_file.entropy import mean_bits
from weightbook._packed_file.manifest import StoredWeight
from weightbook._packed_file.reader import PackedReader, open_packed, read_packed
from weightbook._packed_file.rounding import CODEBOOK_TYPES, Rounded, round_centroids
from weightbook._packed_file.sparse import decode_weight, stored_bytes, without_zeros
from weightbook._packed_file.writer import Asset, PackedWriter, weight_bound
