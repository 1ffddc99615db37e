"""All that knows PyMC, PyTensor, nutpie or Bambi."""
