//! Names JSDL's namespaces, which are written with their usual prefixes.

pub const CORE: &str = "http://schemas.ggf.org/jsdl/2005/11/jsdl";
pub const POSIX: &str = "http://schemas.ggf.org/jsdl/2005/11/jsdl-posix";
pub const SPMD: &str = "http://schemas.ogf.org/jsdl/2007/02/jsdl-spmd";
