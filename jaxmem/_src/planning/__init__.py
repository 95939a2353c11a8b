"""Choose the rewrite with which a program fits a budget on a device."""
