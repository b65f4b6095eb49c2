//! Transactions, expiry and concurrent writers.
