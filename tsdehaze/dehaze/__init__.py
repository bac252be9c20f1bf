"""The three dehazing stages: statistics, estimation and correction."""
