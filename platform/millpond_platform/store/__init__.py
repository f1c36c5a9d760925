"""The service's database, which is the truth about every job."""
