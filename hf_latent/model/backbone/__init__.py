"""All that knows a model family. Outside this folder, a backbone is run only through `BackboneRunner`."""
