"""The part of the core that csrc/bindings/graphs.cpp binds."""
