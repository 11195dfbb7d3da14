"""Tables: data frames, Parquet and text files, and the role of each column."""
