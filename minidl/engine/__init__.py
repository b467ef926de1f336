"""Running a model on checked data. `step` is one step of training; the rest makes that safe and quick."""
