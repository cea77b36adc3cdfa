fn main() {
    jobspace::space_server()
}
