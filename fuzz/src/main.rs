//! The libFuzzer program that `fuzz/run` builds. The variable `PARSER` says what it feeds.

#![no_main]

static PARSER: std::sync::LazyLock<fuzz::Parser> = std::sync::LazyLock::new(|| {
    let name = std::env::var("PARSER").unwrap_or_default();
    fuzz::ALL.into_iter().find(|(known, _)| *known == name).expect("PARSER names a folder of fuzz/inputs").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    PARSER(bytes);
});
