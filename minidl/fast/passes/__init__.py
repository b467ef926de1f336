"""From recorded `calls` to words: `shortening`, then `merging` into `formulas`, then `encoding`."""
