//! The entry point of `space`.

fn main() {
    jobspace::space()
}
