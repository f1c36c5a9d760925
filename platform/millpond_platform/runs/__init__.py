"""From tokens to a run: the model, the plan, the execution and the run folder."""
