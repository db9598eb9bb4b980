"""From profiles, a load and targets to a number of workers for each role."""
