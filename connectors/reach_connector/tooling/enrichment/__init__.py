"""Write routing examples for an imported manifest with a language model. docs/examples.md is the reference."""
