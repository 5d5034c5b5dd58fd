"""From every machine's statuses to one verdict on the job, its report, and its shutdown."""
