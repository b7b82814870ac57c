"""Code that runs during a step and records its loss calls. `ppl_metrics.analysis` evaluates the records afterwards."""
