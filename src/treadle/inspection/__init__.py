"""Why a compiled model is wrong or slow: the search for a fault, and the page about a model."""
