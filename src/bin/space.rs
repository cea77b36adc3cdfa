fn main() {
    jobspace::space()
}
