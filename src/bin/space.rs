//! The entry point of `space`.

/// With `--local` it runs a server and a taker, in which the system's allocator would take a third of the time.
#[cfg(feature = "local")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    jobspace::space()
}
