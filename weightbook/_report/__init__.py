"""What `weightbook inspect` shows of a model's weights: a table, JSON or a page. NumPy only."""

from weightbook._report.page import render_page
from weightbook._report.statistics import weight_statistics
from weightbook._report.summary import Curve, Row, Summary, summary_of_packed_file
