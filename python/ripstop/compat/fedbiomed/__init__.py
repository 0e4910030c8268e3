"""Fed-BioMed 3.4 and 6, translated onto ripstop.federated.

`common` and `researcher` mirror its packages. The other modules are Ripstop's own.
"""
