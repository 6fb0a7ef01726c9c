clouds:
  old:
    auth: {auth_url: 'http://127.0.0.1:1/identity', username: routers, password: routers-password, project_name: routers, domain_name: Default}
