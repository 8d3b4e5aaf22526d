"""The size and count limits of the weather service."""

# Stored data
MAX_DATASET_NAME_LENGTH = 64
MAX_MEASURE_NAME_LENGTH = 64
MAX_MEASURES_PER_DATASET = 500
MAX_LABEL_LENGTH = 120  # a unit or a description read from a file
MIN_STEP_DEGREES = 0.001

# Sizes that an input file declares
MAX_CELLS_PER_FIELD = 30_000_000  # ERA5-Land has 6.5 million
MAX_CELLS_PER_AXIS = 100_000
MAX_HOURS_PER_FILE = 2_000_000  # 228 years
MAX_VALUES_PER_FILE_BYTE = 10_000  # a file that declares more is rejected as sparse
VALUE_RATIO_CHECK_THRESHOLD = 1_000_000_000  # up to this many values, MAX_VALUES_PER_FILE_BYTE does not apply
MAX_CHUNK_VALUES = 128_000_000
MAX_CSV_BYTES = 1024**3
MAX_POINTS_PER_LOAD = 1_000_000

# Zip archives
MAX_ZIP_MEMBERS = 10_000
MAX_ZIP_EXPANSION_RATIO = 200
ZIP_RATIO_CHECK_THRESHOLD_BYTES = 256 * 1024**2  # up to this size, MAX_ZIP_EXPANSION_RATIO does not apply

# Requests
MAX_POINTS_PER_REQUEST = 1000
MAX_MEASURES_PER_REQUEST = MAX_MEASURES_PER_DATASET
MAX_STATISTICS_PER_REQUEST = 16
SERIES_YEARS = range(1800, 2301)

# Memory use of one call
MAX_CONCURRENT_LOOKUPS = 100
MAX_PREFETCHED_BLOCKS = 1500  # about 3 MB
MAX_YEARS_PER_CHUNK = 5  # 0.6 MB for an hourly series
MAX_YEARS_PER_AGGREGATED_CHUNK = 20  # 0.1 MB for a daily series, from 0.7 MB of hourly values
MESSAGE_FLUSH_BYTES = 512 * 1024  # a message is sent once a chunk brings it to this size
MAX_CACHED_RESULT_BYTES = 4 * 1024**2
