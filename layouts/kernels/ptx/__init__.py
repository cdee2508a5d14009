"""PTX front end: the parser, typed instructions, their decoded effects, and the CFG."""
