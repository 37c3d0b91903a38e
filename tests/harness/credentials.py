import time

import jwt

PROVIDER_KEY = "sk-provider-0123456789"
BACKEND_KEY = "gw-backend-0123456789"
JWT_SECRET = "a test secret that is long enough for HS256"
VARIABLES = {
    "PROVIDER_KEY": PROVIDER_KEY,
    "BACKEND_KEY": BACKEND_KEY,
    "JWT_SECRET": JWT_SECRET,
    "OTHER_KEY": "gw-other-0123456789",
}
AUTH = {
    "keys": [{"name": "backend", "key_env": "BACKEND_KEY"}],
    "jwt": {"secret_env": "JWT_SECRET", "audience": "gateway", "cookie": "session"},
}


def bearer(credential):
    return {"authorization": f"Bearer {credential}"}


def token(key=JWT_SECRET, algorithm="HS256", headers=None, **claims):
    claims = {"sub": "user-17", "exp": time.time() + 3600, "aud": "gateway"} | claims
    return jwt.encode({name: value for name, value in claims.items() if value is not None}, key, algorithm, headers)


def holding_key(url, **options):
    return {"upstreams": [{"url": url, "api_key_env": "PROVIDER_KEY", **options}]}


BACKEND = bearer(BACKEND_KEY)
