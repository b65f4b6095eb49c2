//! A store whose credentials we find ourselves. A read that is refused takes up rotated ones.
//!
//! It is built on its first request, since a registry cannot wait for a lookup.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use tokio::sync::OnceCell;

use super::login::{Identity, Login};
use crate::model::Error;
use crate::storage::answer::StoreAnswer;

pub(super) struct Opened<I: Identity> {
    pub store: Arc<dyn ObjectStore>,
    /// What the store signs with, unless its requests go unsigned or a catalog signs them.
    pub login: Option<Arc<Login<I>>>,
}

/// If it fails to open, the next request tries again.
pub(super) struct SignedStore<I: Identity>(Arc<Shared<I>>);

struct Shared<I: Identity> {
    open: Box<Open<I>>,
    opened: OnceCell<Opened<I>>,
}

type Open<I> = dyn Fn() -> BoxFuture<'static, Result<Opened<I>, Error>> + Send + Sync;
type Items<T> = BoxStream<'static, Result<T>>;

impl<I: Identity> SignedStore<I> {
    pub fn new<F>(open: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Opened<I>, Error>> + Send + 'static,
    {
        let open = Box::new(move || open().boxed());
        SignedStore(Arc::new(Shared { open, opened: OnceCell::new() }))
    }

    async fn opened(&self) -> Result<&Opened<I>> {
        Ok(self.0.opened.get_or_try_init(&*self.0.open).await?)
    }

    async fn store(&self) -> Result<&dyn ObjectStore> {
        Ok(self.opened().await?.store.as_ref())
    }

    async fn read<T, F: Future<Output = Result<T>>>(
        &self,
        request: impl Fn(Arc<dyn ObjectStore>) -> F,
    ) -> Result<T> {
        let Opened { store, login } = self.opened().await?;
        let Some(login) = login else { return request(store.clone()).await };
        let is_refused = |outcome: &Result<T>| {
            let answer = outcome.as_ref().err().and_then(|error| StoreAnswer::of(error));
            answer.is_some_and(|answer| answer.may_refuse_credentials())
        };
        login.request(|| request(store.clone()), is_refused).await?
    }

    /// Only the first page can be asked for again.
    fn pages(
        &self,
        list: impl Fn(&dyn ObjectStore) -> Items<ObjectMeta> + Send + Sync + 'static,
    ) -> Items<ObjectMeta> {
        let this = SignedStore(self.0.clone());
        let start = move |store: Arc<dyn ObjectStore>| {
            let mut items = list(store.as_ref()).fuse();
            async move { Ok(stream::iter(items.try_next().await?.map(Ok)).chain(items)) }
        };
        stream::once(async move { this.read(start).await }).try_flatten().boxed()
    }
}

#[async_trait]
impl<I: Identity> ObjectStore for SignedStore<I> {
    async fn get_opts(&self, key: &Path, options: GetOptions) -> Result<GetResult> {
        let options = &options;
        self.read(|store| async move { store.get_opts(key, options.clone()).await }).await
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let prefix = prefix.cloned();
        self.pages(move |store| store.list(prefix.as_ref()))
    }

    fn list_with_offset(
        &self,
        prefix: Option<&Path>,
        offset: &Path,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        let (prefix, offset) = (prefix.cloned(), offset.clone());
        self.pages(move |store| store.list_with_offset(prefix.as_ref(), &offset))
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.read(|store| async move { store.list_with_delimiter(prefix).await }).await
    }

    async fn put_opts(&self, key: &Path, data: PutPayload, opts: PutOptions) -> Result<PutResult> {
        self.store().await?.put_opts(key, data, opts).await
    }

    async fn put_multipart_opts(
        &self,
        key: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.store().await?.put_multipart_opts(key, options).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.store().await?.copy_opts(from, to, options).await
    }

    fn delete_stream(
        &self,
        keys: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let this = SignedStore(self.0.clone());
        let start = async move { this.store().await.map(|store| store.delete_stream(keys)) };
        stream::once(start).try_flatten().boxed()
    }
}

impl<I: Identity> fmt::Display for SignedStore<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SignedStore")
    }
}

/// Leaves out the store, which may print its token.
impl<I: Identity> fmt::Debug for SignedStore<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
