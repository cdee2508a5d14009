"""Core value types (layouts, tensors, swizzles), results, findings, errors and limits."""
