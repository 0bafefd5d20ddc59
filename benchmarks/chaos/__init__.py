"""A seeded chaos run: requests against a graph whose replicas are killed and stopped at random."""
