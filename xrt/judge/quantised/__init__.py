"""Three questions about a quantised file: is it this model, does each runtime compute it, and what does it cost."""
