"""One request's KV: where its tokens sit, the stored pages that it shares, and the rows of its own."""
