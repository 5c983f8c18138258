"""One file for each model library. A host says where things are; it knows no method."""
