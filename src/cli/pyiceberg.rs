//! Moved to the library.
