"""The part of the core that csrc/bindings/updates.cpp binds."""
