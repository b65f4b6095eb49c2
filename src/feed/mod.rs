//! The stream API: steps in apply order, following a branch, and the cursor.
