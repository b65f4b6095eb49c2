//! Delivers a feed to a destination that owns its cursor.
