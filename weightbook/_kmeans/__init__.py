"""k-means in one dimension, for many rows at once."""

from weightbook._kmeans.optimal import optimal_centroids
from weightbook._kmeans.weighted import weighted_centroids
