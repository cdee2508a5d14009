"""Export of a result as text or graphics. Writers yield chunks, so large tables stream."""
