//! Output formats over `Write`.
