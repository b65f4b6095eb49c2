//! Which snapshots end a commit, and which lie inside a transaction.
