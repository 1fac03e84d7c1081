//! Runs the programs of the README and the manual as doctests. No other build reads those files,
//! which lie outside the package.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[doc = include_str!(concat!("../../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme: "README.md",
    tutorial: "docs/tutorial.md",
    portals: "docs/portals.md",
    messages: "docs/messages.md",
    endpoints: "docs/endpoints.md",
    collectives: "docs/collectives.md",
    windows: "docs/windows.md",
    simulator: "docs/simulator.md",
}
