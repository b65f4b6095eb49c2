//! Every route to a table opens it alike.
