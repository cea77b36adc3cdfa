//! The entry point of `space-server`.

/// The server uses mimalloc, because the system's allocator costs it a third of its run time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    jobspace::space_server()
}
