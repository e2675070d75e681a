"""From files to a Cohort: tables, cohort folders and the benchmark catalogue."""
