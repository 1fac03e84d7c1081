//! An interface's part in a [`Report`](crate::inspect::Report): its [`lists`], and its other [`objects`].

mod lists;
mod objects;

pub(crate) use self::lists::Dialect;
