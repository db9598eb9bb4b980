"""Request bodies of odd shapes, against a proxy under a memory cap."""
