//! Tables with the oddities of real writers.
