"""Whether training helped: replies judged against the expected ones, with intervals."""
