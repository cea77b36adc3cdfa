fn main() {
    jobspace::job_taker()
}
