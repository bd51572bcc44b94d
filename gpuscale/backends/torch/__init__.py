"""Maps in torch's own operators, for autograd, compilers and exporters. Imports torch."""
