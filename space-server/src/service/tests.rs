//! Uses a server as a second front end would: through the service alone, with nothing serving HTTP.

use super::*;
use crate::{Config, Server};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use space_core::error::{Kind, Result};
use space_core::jobs::Order;
use space_model::id::Id;
use space_model::job::JobResult;
use space_model::spec::JobSpec;
use space_model::template::Template;
use space_model::wire::{NewToken, Quota, Role};
use std::sync::Arc;
use std::time::Duration;

struct Front {
    server: Server,
    admin: Arc<Identity>,
    _folder: tempfile::TempDir,
}

impl Front {
    async fn start() -> Self {
        let _folder = tempfile::tempdir().unwrap();
        let mut config = Config::new(_folder.path().join("data"));
        config.listen.set_port(0);
        let server = Server::start(config).await.unwrap();
        let admin = server.service().authenticate(Credentials::token(server.token())).await.unwrap();
        Self { server, admin, _folder }
    }

    fn authorize<P: Permission>(&self, user: &Arc<Identity>) -> Result<Authorized<P>> {
        self.server.service().authorize(user.clone(), Some("main"), Duration::ZERO)
    }

    fn call<P: Permission>(&self, user: &Arc<Identity>) -> Authorized<P> {
        self.authorize(user).unwrap()
    }

    fn refusal<P: Permission>(&self, user: &Arc<Identity>) -> Option<Kind> {
        self.authorize::<P>(user).err().map(|error| error.kind)
    }

    async fn user(&self, name: &str, role: Role) -> Arc<Identity> {
        let mut new = NewToken::default();
        (new.name, new.roles) = (name.into(), [("main".into(), role)].into());
        let info = self.call::<can::ManageServer>(&self.admin).create_token(new, no_key()).await.unwrap();
        self.server.service().authenticate(Credentials::token(&info.token.unwrap())).await.unwrap()
    }
}

fn no_key() -> Idempotency<'static> {
    Idempotency::default()
}

fn stream(bytes: &[u8]) -> impl Stream<Item = Result<Bytes>> + Unpin + use<> {
    futures_util::stream::iter([Ok(Bytes::copy_from_slice(bytes))])
}

async fn read(download: Download) -> Vec<u8> {
    match download.read(0..u64::MAX).await.unwrap() {
        Chunks::Whole(bytes) => bytes.into(),
        Chunks::Stream(chunks) => chunks.try_concat().await.unwrap(),
    }
}

#[tokio::test]
async fn a_job_with_files_goes_from_submission_to_result() {
    let front = Front::start().await;
    let (ann, bob) = (&front.user("ann", Role::User).await, &front.user("bob", Role::User).await);
    let input =
        front.call::<can::Upload>(ann).put_file(UploadOptions::default(), stream(b"input")).await.unwrap();
    let submit = async |user| {
        let specs = vec![JobSpec::program("cat").input("in", input.hash.clone())];
        let (part, _) = Submission { specs, ..Submission::default() }.into_part().unwrap();
        front.call::<can::Change>(user).submit(part, Idempotency { key: Some(b"first"), ..no_key() }).await
    };
    assert!(submit(bob).await.unwrap_err().detail.contains("of yours"));
    assert_eq!([submit(ann).await.unwrap().batch, submit(ann).await.unwrap().batch], [1, 1]);

    let (template, taker) = (Template::read(b"<Job/>").unwrap(), front.call::<can::Take>(ann));
    let job = taker.take(template, TakeOptions::default(), no_key()).await.unwrap().found.remove(0);
    let (lease, output) = (job.lease.unwrap().0, vec![b'x'; 100_000]);
    let file = front.call::<can::Download>(ann).get_file(input.hash.clone(), None).await.unwrap();
    assert_eq!(read(file).await, b"input");
    taker.attach_output(&lease, OutputSlot::Stdout, stream(&output)).await.unwrap();
    taker.finish_job(&lease, JobResult::exited(0), no_key()).await.unwrap();

    let viewer = front.call::<can::View>(ann);
    let results = viewer.results(Id::Batch(1), Order::Index, 0, None).await.unwrap();
    assert!(results.complete && results.jobs[0].info.succeeded());
    assert_eq!(
        read(viewer.output(Id::Job(1, 1), OutputStream::Stdout).await.unwrap().download).await,
        output
    );
    assert_eq!(front.call::<can::View>(bob).job(Id::Job(1, 1)).await.unwrap_err().kind, Kind::NotFound);
}

#[tokio::test]
async fn roles_limits_and_revocation_hold_without_http() {
    let front = Front::start().await;
    let (viewer, keeper) = (&front.user("vi", Role::Viewer).await, &front.user("kim", Role::Admin).await);
    assert_eq!(front.refusal::<can::Change>(viewer), Some(Kind::Forbidden));
    assert_eq!(front.refusal::<can::ManageSpace>(keeper), None);
    assert_eq!(front.refusal::<can::ManageServer>(keeper), Some(Kind::Forbidden));
    assert_eq!(front.refusal::<can::UseToken>(&Arc::default()), Some(Kind::Unauthorized));
    let admission =
        front.server.service().admit(can::View::RULE, viewer.clone(), Some("main"), Duration::ZERO);
    assert!(Arc::new(admission.unwrap()).authorized::<can::Change>().is_err());

    let (admin, mut quota) = (front.call::<can::ManageServer>(&front.admin), Quota::default());
    quota.rate = Some(1);
    admin.set_quota("vi".into(), quota).await.unwrap();
    assert!((0..100).any(|_| front.refusal::<can::View>(viewer) == Some(Kind::Busy)));

    let under_way = front.call::<can::View>(keeper);
    admin.revoke_token("kim".into(), no_key()).await.unwrap();
    assert_eq!(under_way.ended().await.kind, Kind::Unauthorized);
    assert_eq!(front.refusal::<can::View>(keeper), Some(Kind::Unauthorized));
}
