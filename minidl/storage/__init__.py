"""The model file: its bytes in `file`, the model as JSON in `whole_model`, and one object as JSON in `objects`."""
