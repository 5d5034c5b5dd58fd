"""`thinwire compare`: one workload, trained with several methods, seeds and rates."""
